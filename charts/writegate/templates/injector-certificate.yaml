{{- if .Values.injector.enabled }}
{{- $name := include "writegate.injector.name" . }}
{{- $labels := include "writegate.labels" (dict "root" . "component" "injector") }}
{{- if not .Values.injector.certManager }}
# The injector fills this in. Since it exists, the injector needs no right to create Secrets,
# which RBAC could not limit to one name.
apiVersion: v1
kind: Secret
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
type: Opaque
{{- else }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  isCA: true
  commonName: writegate injector CA
  duration: 87600h
  # With the same key, a renewed CA still vouches for the certificate that is being served.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  secretName: {{ $name }}-ca
  issuerRef: {name: {{ $name }}}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  secretName: {{ $name }}-tls
  issuerRef: {name: {{ $name }}-ca}
{{- end }}
{{- end }}
