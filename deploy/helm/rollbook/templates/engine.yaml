{{- if .Values.engine.enabled }}
{{- $this := list . "engine" }}
{{- $engine := .Values.engine }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rollbook.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $engine.replicas }}
  selector:
    matchLabels: {{- include "rollbook.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollbook.labels" $this | nindent 8 }}
    spec:
      {{- include "rollbook.pod" $this | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $engine.sidecar.drainTimeout 30 }}
      # Kubernetes stops a container of this kind only after the others have ended. So rollbook drains first.
      initContainers:
        - name: engine
          restartPolicy: Always
          image: {{ quote $engine.image }}
          command:
            {{- range $engine.command }}
            - {{ include "rollbook.text" . }}
            {{- end }}
          resources: {{ toJson $engine.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          env:
            - { name: HOME, value: /home/engine }
            - { name: ENGINE_PORT, value: "{{ $engine.port }}" }
            {{- range $engine.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{ name: engine, containerPort: {{ $engine.port }} }]
          volumeMounts:
            - { name: home, mountPath: /home/engine }
            - { name: shared-memory, mountPath: /dev/shm }
      containers:
        - name: rollbook
          {{- include "rollbook.container" (list . $engine.sidecar) | nindent 10 }}
          args:
            - register
            - --url=http://0.0.0.0:{{ $engine.port }}
            - --health=0.0.0.0:7382
            - --drain-timeout={{ int $engine.sidecar.drainTimeout }}
            {{- range $engine.sidecar.args }}
            - {{ include "rollbook.text" . }}
            {{- end }}
          ports: [{ name: health, containerPort: 7382 }]
          livenessProbe:
            httpGet: { path: /livez, port: health }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - { name: secrets, mountPath: /run/rollbook/secrets, readOnly: true }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
        - {{- include "rollbook.secrets" $engine.sidecar.secrets | nindent 10 }}
---
{{ include "rollbook.budget" $this }}
{{- end }}
