{{- if and .Values.nodeLifecycle.enabled .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "writegate.monitoring.metadata" . | fromYaml }}
  {{- set $metadata "name" (printf "%s-node-lifecycle" $metadata.name) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" (dict "root" . "component" "node-lifecycle") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
