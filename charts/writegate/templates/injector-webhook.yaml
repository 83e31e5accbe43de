{{- if .Values.injector.enabled }}
{{- $name := include "writegate.injector.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "writegate.injector.metadata" . | nindent 2 }}
  {{- if .Values.injector.certManager }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  - name: inject.writegate.io
    # caBundle is left to the injector or cert-manager, so that no render and no upgrade changes it.
    clientConfig:
      service:
        name: {{ $name }}
        namespace: {{ .Release.Namespace | quote }}
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    # Any value but "false" is sent, so that a misspelt one is refused and not ignored.
    objectSelector:
      matchExpressions:
        - {key: writegate.io/inject, operator: Exists}
        - {key: writegate.io/inject, operator: NotIn, values: ["false"]}
    # A mirror pod only reports a static pod, which must show up even while the injector is down.
    matchConditions:
      - name: not-a-mirror-pod
        expression: >-
          !has(object.metadata.annotations) ||
          !('kubernetes.io/config.mirror' in object.metadata.annotations)
    failurePolicy: Fail
    # A later webhook may set KUBERNETES_SERVICE_HOST, which then has to become the upstream.
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: 10
    admissionReviewVersions: [v1]
{{- end }}
