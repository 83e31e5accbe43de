groups:
  - name: writegate
    rules:
      # Not leader_election_master_status: controllers export that too, and theirs stays at 1
      # while the gate is closed.
      - alert: WritegateNoLeader
        expr: max by (namespace, name) (writegate_state{state="leading"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No replica may write for the Lease {{ $labels.name }}.
          description: >-
            No sidecar in {{ $labels.namespace }} holds this Lease. `writegate status` in
            a sidecar says why. If an annotation names the Lease, check that the controller uses it.
      - alert: WritegateLongRecovery
        expr: max by (namespace, pod, name) (writegate_state{state="recovering"}) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pod }} cannot renew the Lease {{ $labels.name }}."
          description: >-
            Its writes are blocked, and its term ends at the recovery deadline. Check the apiserver,
            etcd and the network from {{ $labels.namespace }}/{{ $labels.pod }}.
      - alert: WritegateRejectingWrites
        expr: sum by (namespace, pod, name) (rate(leader_election_write_gate_rejections_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pod }} keeps writing while its gate is closed."
          description: >-
            The sidecar's log in {{ $labels.namespace }}/{{ $labels.pod }} names the requests. If a
            standby needs them, let them pass with --allow.
