{{- $role := .Values.control }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $role.tlsSecret) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kindling.name" . }}-control
  labels:
    {{- include "kindling.labels" (list . "control") | nindent 4 }}
spec:
  replicas: {{ $role.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "kindling.selector" (list . "control") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kindling.labels" (list . "control") | nindent 8 }}
      annotations:
        {{- include "kindling.podAnnotations" (list . $role) | nindent 8 }}
    spec:
      {{- include "kindling.pod" (list . $role) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kindling.selector" (list $ "control") | nindent 14 }}
        {{- end }}
      containers:
        - name: control
          {{- include "kindling.image" . | nindent 10 }}
          args:
            - control
            - --config=/etc/kindling/kindling.toml
            - --listen=0.0.0.0:7070
            - --id=$(POD_NAME)
            {{- if $role.tlsSecret }}
            - --tls-certificate=/etc/kindling-tls/tls.crt
            - --tls-key=/etc/kindling-tls/tls.key
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- include "kindling.env" . | trim | nindent 12 }}
            {{- range $role.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7070}
          # A control waits for PostgreSQL when it starts.
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # New connections arrive until every proxy has seen that this pod is stopping.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson $role.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- include "kindling.mounts" . | nindent 12 }}
            {{- if $role.tlsSecret }}
            - {name: tls, mountPath: /etc/kindling-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kindling.volumes" . | nindent 8 }}
        {{- with $role.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kindling.name" . }}
  labels:
    {{- include "kindling.labels" (list . "control") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kindling.selector" (list . "control") | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kindling.name" . }}-control
  labels:
    {{- include "kindling.labels" (list . "control") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kindling.selector" (list . "control") | nindent 6 }}
