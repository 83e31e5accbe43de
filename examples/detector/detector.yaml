# The example detector behind its sidecar. Put in your two images; docs/detector.md says how.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: liveness-detector
  namespace: writegate
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: liveness-detector
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: liveness-detector
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: liveness-detector}
subjects:
  - {kind: ServiceAccount, name: liveness-detector, namespace: writegate}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: liveness-detector
  namespace: writegate
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [liveness-detector]
    verbs: [get, update]
  # RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: liveness-detector
  namespace: writegate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: liveness-detector}
subjects:
  - {kind: ServiceAccount, name: liveness-detector, namespace: writegate}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: liveness-detector
  namespace: writegate
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: liveness-detector}
  template:
    metadata:
      labels: {app.kubernetes.io/name: liveness-detector}
    spec:
      serviceAccountName: liveness-detector
      nodeSelector: {kubernetes.io/os: linux}
      # If the leader's node dies, only a replica elsewhere can say so.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: liveness-detector}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: writegate
          image: registry.example.com/writegate:0.2.0
          restartPolicy: Always
          args:
            - proxy
            - --lease=writegate/liveness-detector
            - --on-loss=standby
            - --app-health-url=http://127.0.0.1:16445/
            - --admin-listen=0.0.0.0:16444
            - --state-dir=/var/run/writegate
          ports:
            - {name: writegate, containerPort: 16444}
          startupProbe:
            httpGet: {path: /readyz, port: 16444}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: 16444}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: writegate, mountPath: /var/run/writegate}
      containers:
        - name: detector
          image: registry.example.com/liveness-detector:0.1.0
          args:
            - --kubeconfig=/var/run/writegate/kubeconfig
            - --gate-url=http://127.0.0.1:16444
            - --failure-interval=40
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: writegate, mountPath: /var/run/writegate, readOnly: true}
      volumes:
        - name: writegate
          emptyDir: {medium: Memory}
  strategy:
    # With as many replicas as nodes, a surge pod would have nowhere to go.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
