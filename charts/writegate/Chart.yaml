apiVersion: v2
name: writegate
description: Injects a sidecar that lets any controller ride out apiserver outages without a second writer
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecar containers are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [leader-election, sidecar, proxy]
