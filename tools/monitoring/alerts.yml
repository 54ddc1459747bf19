# Prometheus alert rules for kmirror. docs/monitoring.md explains them.
#
# Joined nodes all report their cluster's mirrors, so those rules drop the label `instance`.
# An unknown age is +Inf, and is past every threshold.
groups:
  - name: kmirror
    rules:
      - alert: KmirrorDown
        expr: up{job=~"kmirror.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, wedged or cannot report; its copies are of unknown age."

      - alert: KmirrorRecoveryPointOld
        expr: max without (instance) (kmirror_rpo_seconds) > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A failover of {{ $labels.mirror }} could lose more than 30 s of records. Run `kmirror ready`."

      - alert: KmirrorNothingCopied
        expr: up{job=~"kmirror.*"} == 1 unless on (job) kmirror_rpo_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no mirror, or all are failed over."

      - alert: KmirrorPartitionsStopped
        expr: >-
          max without (instance, state)
          (kmirror_partitions{state="STOPPED"} - min_over_time(kmirror_partitions{state="STOPPED"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Within the last hour, partitions of {{ $labels.mirror }} were failed over or deleted on the source."

      - alert: KmirrorPartitionsFailed
        expr: >-
          max without (instance, state) (kmirror_partitions{state="FAILED"}) > 0
          or max without (instance) (kmirror_partitions_damaged) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.mirror }} has failed or damaged partitions. Run `kmirror describe --failed`."

      - alert: KmirrorOffsetsLost
        # Unlike increase(), this is not fooled by a count that falls when a topic is dropped.
        # The second part sees a loss that is in a node's first sample, as after a long outage.
        expr: >-
          max without (instance) (kmirror_lost_offsets_total - min_over_time(kmirror_lost_offsets_total[1d])) > 0
          or max without (instance) (kmirror_lost_offsets_total) > (
            max without (instance) (last_over_time(kmirror_lost_offsets_total[14d] offset 1d))
            or 0 * max without (instance) (kmirror_lost_offsets_total)
          )
        labels: {severity: critical}
        annotations:
          summary: "Within the last day, the source of {{ $labels.mirror }} deleted records before they were copied."

      - alert: KmirrorTopicsSkipped
        expr: max without (instance) (kmirror_topics_skipped) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some topics match {{ $labels.mirror }} and are not mirrored. Run `kmirror ready`."

      - alert: KmirrorGroupOffsetsOld
        expr: max without (instance, task) (kmirror_sync_age_seconds{task="offsets"}) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "After a failover of {{ $labels.mirror }}, groups could read more than 30 s of records again."

      - alert: KmirrorMetadataOld
        expr: max without (instance) (kmirror_sync_age_seconds{task!="offsets"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.task }} of {{ $labels.mirror }} are not being synced. Run `kmirror describe`."

      - alert: KmirrorDiskLow
        # Written this way round, it also fires when the space is unknown.
        expr: kmirror_disk_free_bytes unless kmirror_disk_free_bytes > kmirror_disk_size_bytes / 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has less than a tenth of its disk left."

      - alert: KmirrorCertificateExpiring
        expr: kmirror_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.owner }} expires within 14 days."
