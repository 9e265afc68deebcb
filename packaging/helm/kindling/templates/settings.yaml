apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kindling.name" . }}
  labels:
    {{- include "kindling.labels" (list . "settings") | nindent 4 }}
data:
  kindling.toml: {{ include "kindling.config" . | trim | printf "%s\n" | toJson }}
{{- if not .Values.credentials.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kindling.name" . }}
  labels:
    {{- include "kindling.labels" (list . "settings") | nindent 4 }}
data:
  {{- with .Values.credentials }}
  KINDLING_DATABASE_URL: {{ b64enc .databaseUrl | quote }}
  KINDLING_FLEET_KEY: {{ b64enc .fleetKey | quote }}
  KINDLING_API_KEY: {{ b64enc .apiKey | quote }}
  {{- if .s3AccessKeyId }}
  AWS_ACCESS_KEY_ID: {{ b64enc .s3AccessKeyId | quote }}
  AWS_SECRET_ACCESS_KEY: {{ b64enc .s3SecretAccessKey | quote }}
  {{- end }}
  {{- end }}
{{- end }}
