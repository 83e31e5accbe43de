# One image serves the injector, every sidecar, the node lifecycle controller and the detector.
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
  # Two or more get a disruption budget.
  replicaCount: 2
  # Have cert-manager issue the webhook's certificate, in place of the injector's own CA.
  certManager: false
  # How long the injector's own CA is valid. It is replaced halfway through.
  caLifetime: 8760h
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
    limits:
      cpu: "1"
      memory: 512Mi
  # The webhook's port in its pods.
  port: 8443
  # For an apiserver that cannot reach the pod network. Each replica then needs a node of its own.
  hostNetwork: false
  # What becomes of a labelled pod while no replica answers. If empty, it starts without a sidecar,
  # unless it has the annotation writegate.io/lease and would then write whether it leads or not.
  # Fail refuses every such pod, and Ignore none.
  failurePolicy: ""
  timeoutSeconds: 10
  # Pods in other namespaces get no sidecar, even if they are labelled.
  namespaceSelector: {}
  networkPolicy:
    # Allows only the webhook's port in, and only `egress` out.
    enabled: false
    # The sources, as in a NetworkPolicy. If empty, any: an apiserver has no pod to select.
    # Prometheus scrapes the same port.
    from: []
    # It must let the injector reach the apiserver.
    egress:
      - ports: [{port: 443}, {port: 6443}]
  # Added to its pods' metadata.
  podLabels: {}
  podAnnotations: {}
  # Merged over the defaults, which meet the restricted Pod Security level.
  podSecurityContext: {}
  securityContext: {}
  # If empty, replicas prefer separate nodes. An entry with no labelSelector gets that of the pods.
  topologySpreadConstraints: []
  # As in a pod's spec.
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
  # Flags for every injected sidecar, each as one word: --log-format=json. A flag of the same name in
  # a pod's writegate.io/args wins, but --allow and --ignore-lease add up.
  args: []
  # Variables for every injected sidecar, as in a container's spec.
  env: []

flowSchema:
  # Service accounts, as NAMESPACE/NAME or NAMESPACE/*, whose Lease requests get the apiserver's
  # leader-election priority level. Those of kube-system have it already.
  serviceAccounts: []

monitoring:
  # PodMonitors for the sidecars of all namespaces, and for this chart's pods.
  # Needs the Prometheus Operator.
  podMonitor: false
  # A PrometheusRule with the alerts in files/alerts.yaml. Needs the Prometheus Operator.
  alerts: false
  # A ConfigMap with a Grafana dashboard, labelled grafana_dashboard: "1".
  dashboard: false
  # Added to those objects, for your Prometheus or Grafana to select them by.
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
    limits:
      cpu: "1"
      memory: 512Mi
  # Added to its pods' metadata.
  podLabels: {}
  podAnnotations: {}
  # Merged over the defaults, which meet the restricted Pod Security level.
  podSecurityContext: {}
  securityContext: {}
  # If empty, replicas prefer separate nodes. An entry with no labelSelector gets that of the pods.
  topologySpreadConstraints: []
  # As in a pod's spec.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Marks dead nodes Unknown, for the nodes whose liveness source is external. See docs/nodes.md.
detector:
  enabled: false
  # Judge all nodes but those labelled writegate.io/liveness-source=kubelet, and not only those
  # labelled external. Change this and nodeLifecycle.livenessSource in separate upgrades.
  allNodes: false
  # Probe all nodes, but mark none and leave their heartbeats on.
  dryRun: false
  # One replica leads; the others keep timers of their own.
  replicaCount: 2
  # More flags for the detector.
  extraArgs: []
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
    limits:
      cpu: "1"
      memory: 512Mi
  # These mean the same as under nodeLifecycle.
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  topologySpreadConstraints: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
