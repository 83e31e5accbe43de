{{- if .Values.injector.enabled }}
{{- $name := include "writegate.injector.name" . }}
{{- $component := dict "root" . "component" "injector" "values" .Values.injector }}
{{- $port := .Values.injector.port | default 8443 | int }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.injector.replicaCount }}
  strategy:
    rollingUpdate:
      {{- /* On the host's network, a new replica may find no node with its port free. */}}
      maxUnavailable: {{ ternary 1 0 (.Values.injector.hostNetwork | default false) }}
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      {{- include "writegate.podMetadata" $component | nindent 6 }}
    spec:
      {{- include "writegate.podSpec" $component | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      {{- if .Values.injector.hostNetwork }}
      hostNetwork: true
      {{- end }}
      containers:
        - name: injector
          image: {{ include "writegate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - injector
            - "--listen=[::]:{{ $port }}"
            - {{ print "--image=" (include "writegate.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - {{ print "--resources=" (.Values.sidecar.resources | default dict | toJson) | quote }}
            {{- /* `$` is doubled, or the kubelet would expand $(NAME) in these. */}}
            {{- range .Values.sidecar.args }}
            - {{ print "--sidecar-arg=" . | replace "$" "$$" | quote }}
            {{- end }}
            {{- range .Values.sidecar.env }}
            - {{ print "--sidecar-env=" (toJson .) | replace "$" "$$" | quote }}
            {{- end }}
            {{- if .Values.injector.certManager }}
            - --tls-dir=/var/run/tls
            {{- else }}
            - --ca-secret={{ $name }}
            - --ca-lifetime={{ .Values.injector.caLifetime }}
            - --webhook-configuration={{ $name }}
            {{- end }}
          ports:
            - name: https
              containerPort: {{ $port }}
          # It answers once it has a certificate that the apiserver trusts.
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            {{- include "writegate.containerSecurityContext" .Values.injector | nindent 12 }}
          resources:
            {{- .Values.injector.resources | default dict | toYaml | nindent 12 }}
          {{- if .Values.injector.certManager }}
          volumeMounts:
            - {name: tls, mountPath: /var/run/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ $name }}-tls
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    {{- include "writegate.selectorLabels" $component | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- $policy := .Values.injector.networkPolicy | default dict }}
{{- if $policy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $port }}}]
      {{- with $policy.from }}
      from: {{ toJson . }}
      {{- end }}
  {{- /* `helm upgrade --reuse-values` from an older chart supplies no default. */}}
  {{- $apiserver := list (dict "ports" (list (dict "port" 443) (dict "port" 6443))) }}
  egress: {{ $policy.egress | default $apiserver | toJson }}
{{- end }}
{{- if gt (int .Values.injector.replicaCount) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
{{- end }}
{{- end }}
