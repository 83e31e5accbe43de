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
            Every gate for this Lease in {{ $labels.namespace }} is closed. `writegate status` in
            a sidecar says why. Check that the annotation names the Lease that the controller uses.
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
          summary: "{{ $labels.pod }} keeps writing without the Lease {{ $labels.name }}."
          description: >-
            The sidecar's log in {{ $labels.namespace }}/{{ $labels.pod }} names the requests. If a
            standby needs them, let them pass with --allow.
