{{- /* Names every missing or conflicting value at once. values.schema.json checks their types. */}}
{{- $problems := list }}
{{- $credentials := .Values.credentials }}
{{- if not .Values.image.repository }}
  {{- $problems = append $problems "set image.repository to where you pushed the image from scripts/build-image" }}
{{- end }}
{{- if not .Values.s3.url }}
  {{- $problems = append $problems "set s3.url to s3://BUCKET/PREFIX" }}
{{- end }}
{{- if $credentials.existingSecret }}
  {{- range $name, $value := omit $credentials "existingSecret" }}
    {{- if $value }}
      {{- $problems = append $problems (printf "credentials.%s conflicts with credentials.existingSecret; put it in that Secret" $name) }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- range list "databaseUrl" "fleetKey" "apiKey" }}
    {{- if not (get $credentials .) }}
      {{- $problems = append $problems (printf "set credentials.%s, or credentials.existingSecret" .) }}
    {{- end }}
  {{- end }}
  {{- if not (regexMatch `^(postgres(ql)?://|$)` $credentials.databaseUrl) }}
    {{- $problems = append $problems "credentials.databaseUrl must begin with postgres://" }}
  {{- end }}
  {{- if and $credentials.fleetKey (lt (len $credentials.fleetKey) 32) }}
    {{- $problems = append $problems "credentials.fleetKey must have at least 32 characters" }}
  {{- end }}
  {{- if ne (empty $credentials.s3AccessKeyId) (empty $credentials.s3SecretAccessKey) }}
    {{- $problems = append $problems "set both credentials.s3AccessKeyId and credentials.s3SecretAccessKey, or neither" }}
  {{- end }}
{{- end }}
{{- range $setting, $value := dict "artifacts" "s3" "listen" "service.port" "preview_url" "previewUrl" "tls" "control.tlsSecret" "vmm" "node.vmm" }}
  {{- if regexMatch (printf `(?m)^\s*(\[\s*%s\s*\]|%s\s*[=.])` $setting $setting) $.Values.config }}
    {{- $problems = append $problems (printf "config sets %s; use the value %s instead" $setting $value) }}
  {{- end }}
{{- end }}
{{- if $problems }}
  {{- fail (printf "\n- %s" (join "\n- " $problems)) }}
{{- end }}
