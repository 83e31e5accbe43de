{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "writegate.monitoring.metadata" . | nindent 2 }}
spec:
  namespaceSelector:
    any: true
  # Sidecars are recognised by their port's name, so that pods without the label count too.
  selector: {}
  podMetricsEndpoints:
    - path: /metrics
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: writegate(-[0-9]+)?
{{- if .Values.injector.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "writegate.monitoring.metadata" . | fromYaml }}
  {{- set $metadata "name" (printf "%s-injector" $metadata.name) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "writegate.selectorLabels" (dict "root" . "component" "injector") | nindent 6 }}
  podMetricsEndpoints:
    - port: https
      scheme: https
      # The metrics hold no secret, and are needed most when the certificate is bad.
      tlsConfig: {insecureSkipVerify: true}
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "writegate.monitoring.metadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
  {{- if (.Values.detector | default dict).enabled }}
        - alert: WritegateDetectorNotJudging
          expr: absent(writegate_detector_judging)
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: No replica of the detector is running, or none is scraped.
  {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "writegate.monitoring.metadata" . | fromYaml }}
  {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  writegate.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
