# One image serves the injector, every sidecar and the node lifecycle controller.
image:
  # Required: where you pushed the image, such as registry.example.com/writegate.
  repository: ""
  # The chart's appVersion if empty. It may end in a digest: 0.2.0@sha256:...
  tag: ""
  pullPolicy: IfNotPresent

# For this chart's own pods, as a list of {name: SECRET}. A sidecar is pulled with the secrets of
# the pod that it joins.
imagePullSecrets: []

# The webhook that adds the sidecar to pods labelled writegate.io/inject: "true".
injector:
  # Switch it off if you inject only with `writegate inject`.
  enabled: true
  # A labelled pod cannot be created while no replica answers. Two or more get a disruption budget.
  replicaCount: 2
  # Have cert-manager issue the webhook's certificate, in place of the injector's own CA.
  certManager: false
  # How long the injector's own CA is valid. It is replaced halfway through.
  caLifetime: 8760h
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
  # As in a pod's spec. Replicas prefer separate nodes whatever is set here.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

sidecar:
  # Of every injected sidecar. The injector fits them to each namespace's LimitRanges and
  # ResourceQuotas. A sidecar that is throttled or killed cannot renew, so keep any limits generous.
  resources:
    requests:
      cpu: 10m
      memory: 16Mi

flowSchema:
  # Service accounts, as NAMESPACE/NAME or NAMESPACE/*, whose Lease requests get the apiserver's
  # leader-election priority level. Those of kube-system have it already.
  serviceAccounts: []

monitoring:
  # A PodMonitor for the sidecars of all namespaces. Needs the Prometheus Operator.
  podMonitor: false
  # A PrometheusRule: no leader, long recovery, lasting rejections. Needs the Prometheus Operator.
  alerts: false
  # A ConfigMap with a Grafana dashboard, labelled grafana_dashboard: "1".
  dashboard: false
  # Added to those three objects, for your Prometheus or Grafana to select them by.
  labels: {}

# writegate-node-lifecycle, which takes the place of kube-controller-manager's node lifecycle
# controller.
nodeLifecycle:
  enabled: false
  # One replica leads; the others stand by.
  replicaCount: 2
  # Who decides that a node is unreachable.
  livenessSource: kubelet
  # Only mark the pods of unreachable nodes as not ready, and leave taints alone.
  podsOnly: false
  # More flags for the controller.
  extraArgs: []
  resources:
    requests:
      cpu: 20m
      memory: 64Mi
  # As in a pod's spec.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
