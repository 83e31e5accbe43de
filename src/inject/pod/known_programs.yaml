# What the traffic of well-known programs does not show. The table in docs/controllers.md is
# generated from this file, by: UPDATE_DOCS=1 cargo test --lib known_programs
#
#   images          How an image's repository ends. Any registry and any tag match.
#   containers      Names that identify it whatever the image.
#   role            controller, the default; or mesh or helper, which the label alone gives no sidecar.
#   refuse          Why it must not be injected.
#   actsOn          What it changes outside the cluster, where the gate does not reach.
#   harmlessOutside It may connect to other servers, but only to read.
#   neverExits      It campaigns again when it loses a Lease, so it has no restart to be saved from.
#   needsRestart    Why it ends worse if it is kept running through an outage, even frozen.
#   copiesAddress   It gives its KUBERNETES_SERVICE_HOST and _PORT to others, and honours KUBECONFIG.
#   servesTraffic   Its leader serves requests too, and serves none while it is frozen.
#   copiesCa        It gives its client's CA to others. The value is the setting that stops that.
#   gainsNothing    Why the sidecar is of no use to it.

- {name: kube-controller-manager, images: [kube-controller-manager], harmlessOutside: true}
- {name: kube-scheduler, images: [kube-scheduler], harmlessOutside: true}
- {name: Flux source-controller, images: [fluxcd/source-controller], harmlessOutside: true, servesTraffic: true}
- {name: Argo Rollouts, images: [argoproj/argo-rollouts]}
- {name: Envoy Gateway, images: [envoyproxy/gateway], servesTraffic: true}
- {name: ingress-nginx, images: [ingress-nginx/controller], neverExits: true, servesTraffic: true}
- {name: istiod, images: [istio/pilot, istio-release/pilot], neverExits: true, servesTraffic: true}
- {name: Kyverno, images: [kyverno/kyverno], servesTraffic: true}
- {name: KEDA, images: [kedacore/keda], harmlessOutside: true, servesTraffic: true}
- {name: Crossplane, images: [crossplane/crossplane], servesTraffic: true}
- {name: Kueue, images: [kueue/kueue], servesTraffic: true}
- {name: snapshot-controller, images: [snapshot-controller]}
- {name: Calico's operator, containers: [tigera-operator], images: [tigera/operator], copiesAddress: true}
- {name: Knative Serving, images: [knative.dev/serving/cmd/controller], neverExits: true}
- name: Tekton Pipelines
  containers: [tekton-pipelines-controller]
  images: [tektoncd/pipeline/controller-10a3e32792f33651396d02b6855a6e36, tektoncd/pipeline/cmd/controller]
  neverExits: true

- name: AWS cloud controller manager
  images: [provider-aws/cloud-controller-manager]
  actsOn: AWS
- name: AWS Load Balancer Controller
  images: [aws-load-balancer-controller]
  actsOn: AWS
  servesTraffic: true
- name: cert-manager
  images: [cert-manager-controller]
  actsOn: ACME servers, DNS and Vault
- name: Cilium operator
  images: [cilium/operator, cilium/operator-aws, cilium/operator-azure, cilium/operator-alibabacloud]
  actsOn: the cloud's IP addresses
- name: Cluster API
  images: [cluster-api-controller]
  actsOn: other clusters
  servesTraffic: true
- name: CSI external-provisioner and external-snapshotter
  containers: [csi-provisioner, csi-snapshotter]
  images: [csi-provisioner, csi-snapshotter, external-provisioner]
  actsOn: storage
- name: CSI external-resizer
  containers: [csi-resizer]
  images: [csi-resizer, external-resizer]
  needsRestart: it drops a claim whose volume is not in its cache yet, and only its next resync or a restart takes that up
- name: CSI external-attacher
  containers: [csi-attacher]
  images: [csi-attacher, external-attacher]
  actsOn: storage
- name: Flux kustomize-controller
  images: [fluxcd/kustomize-controller]
  actsOn: any other cluster that its objects name
- name: Flux helm-controller
  images: [fluxcd/helm-controller]
  actsOn: any other cluster that its objects name
- name: Karpenter
  images: [karpenter/controller]
  actsOn: the cloud's machines
  copiesCa: settings.clusterCABundle
- name: Strimzi
  images: [strimzi/operator]
  actsOn: Kafka

- name: Argo CD
  images: [argoproj/argocd]
  gainsNothing: it has no leader election, apart from an optional one for ApplicationSets
- name: ExternalDNS
  images: [external-dns/external-dns]
  gainsNothing: it has no leader election
- name: External Secrets
  images: [external-secrets/external-secrets]
  actsOn: secret stores
  gainsNothing: it has no leader election unless leaderElect is set
- name: Gatekeeper
  images: [openpolicyagent/gatekeeper]
  gainsNothing: it has no leader election
  servesTraffic: true
- name: MetalLB controller
  images: [metallb/controller]
  gainsNothing: it has no leader election
  servesTraffic: true
- name: Prometheus Operator
  images: [prometheus-operator/prometheus-operator]
  gainsNothing: it has no leader election
- name: Velero
  images: [velero/velero]
  gainsNothing: it has no leader election

- name: kube-vip
  containers: [kube-vip]
  images: [kube-vip, kube-vip-iptables]
  refuse: a leader that is cut off must give up its IP address at once
- name: Longhorn manager
  images: [longhorn-manager]
  refuse: every replica works on volumes, and its Leases guard only minor tasks

- {name: Linkerd's proxy, role: mesh, containers: [linkerd-proxy], images: [linkerd/proxy]}
- {name: Istio's proxy, role: mesh, containers: [istio-proxy], images: [proxyv2]}
- {name: Kuma's proxy, role: mesh, containers: [kuma-sidecar], images: [kuma-dp]}
- {name: Consul's proxy, role: mesh, containers: [consul-dataplane], images: [consul-dataplane]}
- {name: kube-rbac-proxy, role: helper, images: [kube-rbac-proxy]}
- {name: CSI helpers, role: helper, images: [livenessprobe, csi-node-driver-registrar]}
- {name: Vault's agent, role: helper, containers: [vault-agent], images: [hashicorp/vault]}
