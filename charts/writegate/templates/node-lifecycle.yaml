{{- define "writegate.nodeLifecycle.rules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
{{- if not .podsOnly }}
- apiGroups: [""]
  resources: [nodes, nodes/status]
  verbs: [patch]
{{- end }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# A pod's events go into the pod's namespace.
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end }}

{{- if .Values.nodeLifecycle.enabled }}
{{- $values := deepCopy .Values.nodeLifecycle }}
{{- $isExternal := eq $values.livenessSource "external" }}
{{- if and $values.podsOnly $isExternal }}
{{- fail "with nodeLifecycle.podsOnly the stock controller still judges nodes by their heartbeats; leave nodeLifecycle.livenessSource at kubelet" }}
{{- end }}

{{- $args := list }}
{{- if $values.podsOnly }}
{{- $args = list "--pods-only" }}
{{- else if $isExternal }}
{{- $args = list "--node-liveness-source=external" "--feature-gates=ExternalNodeLivenessDetection=true" }}
{{- else if (.Values.detector | default dict).enabled }}
{{- $args = list "--feature-gates=ExternalNodeLivenessDetection=true" }}
{{- end }}

{{- /*
A new node is tainted not-ready until this controller says otherwise, so a replica that did not
tolerate that could never start in a cluster whose nodes are all new.
*/}}
{{- if not $values.podsOnly }}
{{- $notReady := dict "key" "node.kubernetes.io/not-ready" "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $values "tolerations" (append ($values.tolerations | default list) $notReady) }}
{{- end }}

{{- include "writegate.gated" (dict
  "root" . "component" "node-lifecycle" "values" $values
  "container" "controller" "command" (list "/writegate-node-lifecycle") "args" $args
  "rules" (include "writegate.nodeLifecycle.rules" $values | fromYamlArray)
  "readsNodeLeases" (not $values.podsOnly)
) }}
{{- end }}
