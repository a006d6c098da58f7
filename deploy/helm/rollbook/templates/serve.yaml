{{- $this := list . "serve" }}
{{- $serve := .Values.serve }}
{{- $scheme := $serve.tlsSecret | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rollbook.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $serve.replicas }}
  selector:
    matchLabels: {{- include "rollbook.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollbook.labels" $this | nindent 8 }}
    spec:
      {{- include "rollbook.pod" $this | nindent 6 }}
      containers:
        - name: serve
          {{- include "rollbook.container" (list . $serve) | nindent 10 }}
          args:
            - serve
            - --grpc=0.0.0.0:7380
            - --http=0.0.0.0:7381
            {{- if $serve.tlsSecret }}
            - --tls-cert=/run/rollbook/tls/tls.crt
            - --tls-key=/run/rollbook/tls/tls.key
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7380 }
            - { name: http, containerPort: 7381 }
          livenessProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # For the Service to stop sending new clients here.
            preStop: { sleep: { seconds: 5 } }
          volumeMounts:
            - { name: secrets, mountPath: /run/rollbook/secrets, readOnly: true }
            {{- if $serve.tlsSecret }}
            - { name: tls, mountPath: /run/rollbook/tls, readOnly: true }
            {{- end }}
      volumes:
        - {{- include "rollbook.secrets" $serve.secrets | nindent 10 }}
        {{- with $serve.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }}, defaultMode: 0440 } }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "rollbook.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "rollbook.labels" $this | nindent 4 }}
  # A proxy that polls confirms a drain by its next poll of the same server.
  sessionAffinity: ClientIP
  ports:
    - { name: grpc, port: 7380, targetPort: grpc }
    - { name: http, port: 7381, targetPort: http }
---
{{ include "rollbook.budget" $this }}
