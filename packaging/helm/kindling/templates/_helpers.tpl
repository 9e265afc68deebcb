{{/* The release's name, which the Service has and the other names begin with. */}}
{{- define "kindling.name" -}}
{{ ternary .Release.Name (printf "%s-kindling" .Release.Name) (contains "kindling" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* Takes a list of the root and a component. */}}
{{- define "kindling.selector" -}}
app.kubernetes.io/name: kindling
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kindling.labels" -}}
{{ include "kindling.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "kindling.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "kindling.config" -}}
{{- with .Values.previewUrl }}
preview_url = {{ quote . }}
{{- end }}
{{ .Values.config }}
[artifacts]
url = {{ quote .Values.s3.url }}
{{- if not (kindIs "invalid" .Values.s3.cacheMib) }}
cache_mib = {{ int64 .Values.s3.cacheMib }}
{{- end }}
{{- end }}

{{/* Takes a list of the root and a role's values. New settings or credentials replace the pods. */}}
{{- define "kindling.podAnnotations" -}}
checksum/settings: {{ print (include "kindling.config" (first .)) (toJson (first .).Values.credentials) | sha256sum | quote }}
{{- with (last .).podAnnotations }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes a list of the root and a role's values. */}}
{{- define "kindling.pod" -}}
{{- $role := last . -}}
automountServiceAccountToken: false
{{- /* A Service named kindling would add KINDLING_* variables of its own. */}}
enableServiceLinks: false
nodeSelector:
  {{- merge (dict) $role.nodeSelector (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") | toYaml | nindent 2 }}
{{- with $role.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with $role.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kindling.secretName" -}}
{{ .Values.credentials.existingSecret | default (include "kindling.name" .) }}
{{- end }}

{{/* The variables of both roles. */}}
{{- define "kindling.env" -}}
{{- range list "KINDLING_DATABASE_URL" "KINDLING_FLEET_KEY" "KINDLING_API_KEY" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ include "kindling.secretName" $ | quote }}, key: {{ . }}}
{{- end }}
{{- with .Values.otlpEndpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- if .Values.caConfigMap }}
- {name: SSL_CERT_FILE, value: /etc/ssl/certs/ca-certificates.crt}
- {name: SSL_CERT_DIR, value: /etc/kindling-ca}
{{- end }}
{{- end }}

{{- define "kindling.mounts" -}}
- {name: config, mountPath: /etc/kindling, readOnly: true}
{{- if .Values.caConfigMap }}
- {name: ca, mountPath: /etc/kindling-ca, readOnly: true}
{{- end }}
{{- end }}

{{- define "kindling.volumes" -}}
- name: config
  configMap: {name: {{ include "kindling.name" . }}}
{{- with .Values.caConfigMap }}
- name: ca
  configMap: {name: {{ quote . }}}
{{- end }}
{{- end }}
