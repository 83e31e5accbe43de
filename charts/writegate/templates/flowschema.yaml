{{- with .Values.flowSchema.serviceAccounts }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "writegate.fullname" $ }}-leader-election
  labels:
    {{- include "writegate.labels" (dict "root" $ "component" "flow-control") | nindent 4 }}
spec:
  priorityLevelConfiguration:
    name: leader-election
  # Just after the built-in election schemas, and well before the one for all service accounts.
  matchingPrecedence: 210
  distinguisherMethod:
    type: ByUser
  rules:
    - subjects:
        {{- range . }}
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ dir . | quote }}, name: {{ base . | quote }}}
        {{- end }}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: ["*"]
          verbs: [get, create, update, patch]
{{- end }}
