{{- define "writegate.detector.rules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
{{- if not .dryRun }}
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
{{- end }}
{{- end }}

{{- /* `helm upgrade --reuse-values` from a chart without a detector supplies no defaults. */}}
{{- $defaults := dict "replicaCount" 2 "resources" (dict "requests" (dict "cpu" "50m" "memory" "64Mi")) }}
{{- $values := mergeOverwrite $defaults (.Values.detector | default dict) }}
{{- if $values.enabled }}
{{- $controller := .Values.nodeLifecycle }}

{{- /*
A node that is probed stops its heartbeats, so only nodes whose liveness source is external may be.
A dry run stops none.
*/}}
{{- $args := list "--dry-run" }}
{{- if not $values.dryRun }}
{{- if or (not $controller.enabled) $controller.podsOnly }}
{{- fail "the stock node controller takes a node without heartbeats for dead; set nodeLifecycle.enabled=true without podsOnly, or detector.dryRun=true" }}
{{- end }}
{{- if and $values.allNodes (ne $controller.livenessSource "external") }}
{{- fail "detector.allNodes needs nodeLifecycle.livenessSource=external; set that first, and wait for its rollout to end" }}
{{- end }}
{{- $source := ternary "=external" "!=kubelet" (empty $values.allNodes) }}
{{- $args = list (printf "--selector=writegate.io/liveness-source%s" $source) }}
{{- end }}

{{- include "writegate.gated" (dict
  "root" . "component" "detector" "values" $values
  "container" "detector" "command" (list "/writegate" "detector") "args" $args
  "rules" (include "writegate.detector.rules" $values | fromYamlArray)
  "readsNodeLeases" true
) }}
{{- end }}
