name: CSI external-resizer
image: csi-resizer
module: controllers
programs: [github.com/kubernetes-csi/external-resizer/v2/cmd/csi-resizer, ./csi-driver]
# With the label alone its recovery is off. With `csi-resizer.writegate.io/freeze: "true"` it fails this
# run, for the reason in src/inject/pod/known_programs.yaml.
namespace: default
deployment: csi-resizer
kustomization:
  resources: [github.com/kubernetes-csi/external-resizer/v2//deploy/kubernetes/*.yaml]
  patches:
    - target: {kind: Deployment}
      patch: |
        - op: replace
          path: /spec/template/spec/containers/1
          value:
            name: driver
            image: localhost/csi-resizer:1
            command: [csi-driver, lab.writegate.io, /csi/mock.socket]
            volumeMounts: [{name: socket-dir, mountPath: /csi}]
# A claim that is bound to a volume of half its size.
work:
  - apiVersion: v1
    kind: PersistentVolume
    metadata: {name: NAME}
    spec:
      capacity: {storage: 1Gi}
      accessModes: [ReadWriteOnce]
      claimRef: {namespace: work, name: NAME}
      csi: {driver: lab.writegate.io, volumeHandle: NAME}
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: NAME}
    spec: {volumeName: NAME, accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}
done: {status: {capacity: {storage: 2Gi}}}
