{{- $role := .Values.node }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kindling.name" . }}-node
  labels:
    {{- include "kindling.labels" (list . "node") | nindent 4 }}
  annotations: {{ toJson $role.serviceAccountAnnotations }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kindling.name" . }}-node
  labels:
    {{- include "kindling.labels" (list . "node") | nindent 4 }}
spec:
  # One node drains at a time, and the next waits until the others know that it is back.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "kindling.selector" (list . "node") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kindling.labels" (list . "node") | nindent 8 }}
      annotations:
        {{- include "kindling.podAnnotations" (list . $role) | nindent 8 }}
    spec:
      {{- include "kindling.pod" (list . $role) | nindent 6 }}
      serviceAccountName: {{ include "kindling.name" . }}-node
      terminationGracePeriodSeconds: {{ int64 $role.terminationGracePeriodSeconds }}
      initContainers:
        - name: setup
          {{- include "kindling.image" . | nindent 10 }}
          args:
            - setup
            - --config=/etc/kindling/kindling.toml
            - --vmm={{ $role.vmm }}
            - --no-install
            {{- range $role.setupArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson $role.env }}
          resources: {{ toJson $role.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            {{- include "kindling.mounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/kindling}
      containers:
        - name: node
          {{- include "kindling.image" . | nindent 10 }}
          args:
            - node
            - --config=/etc/kindling/kindling.toml
            - --vmm={{ $role.vmm }}
            - --listen=0.0.0.0:7071
            - --advertise=$(POD_IP):7071
            # The id goes with the state directory, and so with the machine.
            - --id=$(NODE_NAME)
            # VMs are in the container's PID namespace and end with it, so none can be adopted.
            - --drain-on-stop
            {{- if $role.join }}
            - --join
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "kindling.env" . | trim | nindent 12 }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ include "kindling.secretName" $ | quote }}, key: {{ . }}, optional: true}
            {{- end }}
            - {name: AWS_REGION, value: {{ quote .Values.s3.region }}}
            {{- with .Values.s3.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            - {name: AWS_ALLOW_HTTP, value: {{ hasPrefix "http:" . | quote }}}
            {{- end }}
            {{- range $role.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: node, containerPort: 7071}
          # A start may have to fetch or make the snapshot of `base`.
          startupProbe:
            httpGet: {path: /healthz, port: node}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: /healthz, port: node}
            periodSeconds: 5
            timeoutSeconds: 5
          # A restart moves every sandbox, so it takes five minutes of silence.
          livenessProbe:
            httpGet: {path: /healthz, port: node}
            timeoutSeconds: 10
            failureThreshold: 30
          resources: {{ toJson $role.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            {{- include "kindling.mounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/kindling}
      volumes:
        {{- include "kindling.volumes" . | nindent 8 }}
        - name: state
          hostPath: {path: {{ quote $role.stateDir }}, type: DirectoryOrCreate}
