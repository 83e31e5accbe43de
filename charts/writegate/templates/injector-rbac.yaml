{{- if .Values.injector.enabled }}
{{- $name := include "writegate.injector.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
{{- $kinds := list "ClusterRole" }}
{{- if not .Values.injector.certManager }}
{{- $kinds = append $kinds "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
rules:
  # To fit a sidecar's resources to its namespace.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
  {{- if not .Values.injector.certManager }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
  {{- end }}
{{- range $kind := $kinds }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "writegate.injector.metadata" $ | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
