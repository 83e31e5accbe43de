{{/* The prefix of every object's name, short enough for any component's suffix. */}}
{{- define "writegate.fullname" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{- .Release.Name | trunc 44 | trimSuffix "-" -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name .Chart.Name | trunc 44 | trimSuffix "-" -}}
{{- end -}}
{{- end }}

{{/* Takes (dict "root" $ "component" NAME). */}}
{{- define "writegate.selectorLabels" -}}
app.kubernetes.io/name: {{ .root.Chart.Name | quote }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* Takes (dict "root" $ "component" NAME). */}}
{{- define "writegate.labels" -}}
{{ include "writegate.selectorLabels" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* The image holds /writegate, its entry point, and /writegate-node-lifecycle. */}}
{{- define "writegate.image" -}}
{{- $hint := "set image.repository to where you pushed the writegate image; docs/install.md says how" -}}
{{ required $hint .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/*
No user is named: the image has a numeric one, and some platforms assign their own.
This and the next take a component's values.
*/}}
{{- define "writegate.podSecurityContext" -}}
{{- $defaults := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- mergeOverwrite $defaults (.podSecurityContext | default dict) | toYaml }}
{{- end }}

{{- define "writegate.containerSecurityContext" -}}
{{- $defaults := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- mergeOverwrite $defaults (.securityContext | default dict) | toYaml }}
{{- end }}

{{/* A pod template's metadata. Takes the same as writegate.podSpec. Our own labels win. */}}
{{- define "writegate.podMetadata" -}}
labels:
  {{- merge (include "writegate.labels" . | fromYaml) (.values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with .values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
The fields that all of our pod specs share.
Takes (dict "root" $ "component" NAME "values" THE_COMPONENT'S_VALUES).
*/}}
{{- define "writegate.podSpec" -}}
enableServiceLinks: false
securityContext:
  {{- include "writegate.podSecurityContext" .values | nindent 2 }}
{{- $selector := dict "matchLabels" (include "writegate.selectorLabels" . | fromYaml) }}
{{- $byNode := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
topologySpreadConstraints:
  {{- range .values.topologySpreadConstraints | default (list $byNode) }}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $selector) | toJson }}
  {{- end }}
nodeSelector:
  {{- merge (dict) (.values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .values.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "writegate.injector.name" -}}
{{ include "writegate.fullname" . }}-injector
{{- end }}

{{/* The name and labels of an object of the injector. */}}
{{- define "writegate.injector.metadata" -}}
name: {{ include "writegate.injector.name" . }}
labels:
  {{- include "writegate.labels" (dict "root" . "component" "injector") | nindent 2 }}
{{- end }}

{{/* The name, namespace and labels of an object for Prometheus or Grafana. */}}
{{- define "writegate.monitoring.metadata" -}}
name: {{ include "writegate.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- $own := include "writegate.labels" (dict "root" . "component" "monitoring") | fromYaml }}
  {{- merge (dict) (.Values.monitoring.labels | default dict) $own | toYaml | nindent 2 }}
{{- end }}
