{{- if .Values.nodeLifecycle.enabled }}
{{- $values := .Values.nodeLifecycle }}
{{- $name := printf "%s-node-lifecycle" (include "writegate.fullname" .) }}
{{- $component := dict "root" . "component" "node-lifecycle" "values" $values }}
{{- if and $values.podsOnly (eq $values.livenessSource "external") }}
{{- fail "with nodeLifecycle.podsOnly the stock controller still judges nodes by their heartbeats; leave nodeLifecycle.livenessSource at kubelet" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "writegate.labels" $component | nindent 4 }}
spec:
  replicas: {{ $values.replicaCount }}
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      {{- include "writegate.podMetadata" $component | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- /*
      A new node is tainted not-ready until this controller says otherwise, so a replica that did
      not tolerate that could never start in a cluster whose nodes are all new.
      */}}
      {{- $own := dict "key" "node.kubernetes.io/not-ready" "operator" "Exists" "effect" "NoSchedule" }}
      {{- $tolerations := concat ($values.tolerations | default list) (ternary list (list $own) $values.podsOnly) }}
      {{- $scheduling := set (deepCopy $values) "tolerations" $tolerations }}
      {{- include "writegate.podSpec" (dict "root" . "component" "node-lifecycle" "values" $scheduling) | nindent 6 }}
      # The sidecar is spelt out, so that the controller does not depend on the injector.
      initContainers:
        - name: writegate
          image: {{ include "writegate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          restartPolicy: Always
          args:
            - proxy
            - --lease={{ .Release.Namespace }}/{{ $name }}
            - --on-loss=standby
            - --app-health-url=http://127.0.0.1:16445/readyz
            - "--admin-listen=[::]:16444"
            - --state-dir=/var/run/writegate
          ports:
            - name: writegate
              containerPort: 16444
          startupProbe:
            httpGet: {path: /readyz, port: 16444}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: 16444}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.sidecar.resources | nindent 12 }}
          securityContext:
            {{- include "writegate.containerSecurityContext" $values | nindent 12 }}
          volumeMounts:
            - name: writegate
              mountPath: /var/run/writegate
      containers:
        - name: controller
          image: {{ include "writegate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/writegate-node-lifecycle]
          args:
            - --kubeconfig=/var/run/writegate/kubeconfig
            - --gate-url=http://127.0.0.1:16444
            - "--admin-listen=[::]:16445"
            {{- if $values.podsOnly }}
            - --pods-only
            {{- else if eq $values.livenessSource "external" }}
            - --node-liveness-source=external
            - --feature-gates=ExternalNodeLivenessDetection=true
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 16445
          readinessProbe:
            httpGet: {path: /readyz, port: 16445}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: 16445}
            timeoutSeconds: 5
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          securityContext:
            {{- include "writegate.containerSecurityContext" $values | nindent 12 }}
          volumeMounts:
            - name: writegate
              mountPath: /var/run/writegate
              readOnly: true
      volumes:
        - name: writegate
          emptyDir:
            medium: Memory
{{- if gt (int $values.replicaCount) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "writegate.labels" $component | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
{{- end }}
{{- end }}
