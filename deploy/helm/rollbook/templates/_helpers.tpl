{{/* Most of these take a list: the chart's top, and the component, which is "serve" or "engine". */}}

{{- define "rollbook.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "rollbook.labels" -}}
app.kubernetes.io/name: rollbook
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Any one value, quoted. Helm reads a file's numbers as floats, and would write 1048576 as 1.048576e+06. */}}
{{- define "rollbook.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}

{{- define "rollbook.metadata" -}}
name: {{ include "rollbook.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "rollbook.labels" . | nindent 2 }}
{{- end }}

{{- define "rollbook.pod" -}}
{{- $values := index (first .).Values (last .) -}}
automountServiceAccountToken: false
{{- /* A Service named vllm would set VLLM_PORT to a URL. */}}
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "rollbook.labels" . | nindent 8 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "rollbook.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rollbook.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "rollbook.labels" . | nindent 6 }}
{{- end }}

{{/* This one takes the chart's top, and the container's values. */}}
{{- define "rollbook.container" -}}
{{- $top := (first .).Values -}}
image: {{ $top.image | quote }}
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
env:
  - name: ETCD_ENDPOINTS
    value: {{ join "," $top.etcd.endpoints | required "set etcd.endpoints to the members of your etcd" | quote }}
  {{- range $variable, $_ := (last .).secrets }}
  - { name: {{ $variable }}_FILE, value: /run/rollbook/secrets/{{ $variable }} }
  {{- end }}
  {{- range $variable, $value := $top.env }}
  - { name: {{ quote $variable }}, value: {{ include "rollbook.text" $value }} }
  {{- end }}
{{- end }}

{{/* And this one, its secrets. */}}
{{- define "rollbook.secrets" -}}
name: secrets
projected:
  defaultMode: 0440
  sources:
    {{- range $variable, $secret := . }}
    - secret:
        name: {{ quote $secret.name }}
        items: [{ key: {{ quote $secret.key }}, path: {{ $variable }} }]
    {{- else }} []
    {{- end }}
{{- end }}
