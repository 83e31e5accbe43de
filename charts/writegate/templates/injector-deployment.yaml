{{- if .Values.injector.enabled }}
{{- $name := include "writegate.injector.name" . }}
{{- $component := dict "root" . "component" "injector" "values" .Values.injector }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.injector.replicaCount }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "writegate.labels" $component | nindent 8 }}
    spec:
      {{- include "writegate.podSpec" $component | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      containers:
        - name: injector
          image: {{ include "writegate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - injector
            - {{ print "--image=" (include "writegate.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - {{ print "--resources=" (.Values.sidecar.resources | default dict | toJson) | quote }}
            {{- if .Values.injector.certManager }}
            - --tls-dir=/var/run/tls
            {{- else }}
            - --ca-secret={{ $name }}
            - --ca-lifetime={{ .Values.injector.caLifetime }}
            - --webhook-configuration={{ $name }}
            {{- end }}
          ports:
            - name: https
              containerPort: 8443
          # It answers once it has a certificate that the apiserver trusts.
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            {{- include "writegate.containerSecurityContext" . | nindent 12 }}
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
