# promtool test rules tools/monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a source stops, and two joined nodes say so
    interval: 1m
    input_series:
      - {series: 'kmirror_rpo_seconds{mirror="east",instance="a"}', values: 1 1 1+60x10}
      - {series: 'kmirror_rpo_seconds{mirror="east",instance="b"}', values: 1 1 1+60x10}
      - {series: 'kmirror_rpo_seconds{mirror="well",instance="a"}', values: 1+0x12}
      - {series: 'kmirror_sync_age_seconds{mirror="east",task="offsets",instance="a"}', values: 1 1 1+60x20}
      - {series: 'kmirror_sync_age_seconds{mirror="east",task="acls",instance="a"}', values: 1 1 1+60x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: KmirrorRecoveryPointOld}
      - eval_time: 4m
        alertname: KmirrorRecoveryPointOld
        exp_alerts: &old
          - exp_labels: {mirror: east, severity: critical}
            exp_annotations: {summary: "A failover of east could lose more than 30 s of records. Run `kmirror ready`."}
      - eval_time: 8m
        alertname: KmirrorGroupOffsetsOld
        exp_alerts:
          - exp_labels: {mirror: east, severity: warning}
            exp_annotations: {summary: "After a failover of east, groups could read more than 30 s of records again."}
      - {eval_time: 8m, alertname: KmirrorMetadataOld}
      - eval_time: 12m
        alertname: KmirrorMetadataOld
        exp_alerts:
          - exp_labels: {mirror: east, task: acls, severity: warning}
            exp_annotations: {summary: "The acls of east are not being synced. Run `kmirror describe`."}

  - name: what is unknown is not well
    interval: 1m
    input_series:
      - {series: 'kmirror_rpo_seconds{mirror="east",instance="a"}', values: 1 +Inf +Inf}
      - {series: 'up{job="kmirror",instance="a"}', values: 1 0 0}
      - {series: 'up{job="other",instance="b"}', values: 0 0 0}
      - {series: 'kmirror_disk_free_bytes{instance="a"}', values: NaN NaN NaN NaN NaN NaN}
      - {series: 'kmirror_disk_size_bytes{instance="a"}', values: NaN NaN NaN NaN NaN NaN}
    alert_rule_test:
      - {eval_time: 2m, alertname: KmirrorRecoveryPointOld, exp_alerts: *old}
      - eval_time: 2m
        alertname: KmirrorDown
        exp_alerts:
          - exp_labels: {job: kmirror, instance: a, severity: critical}
            exp_annotations: {summary: "a is down, wedged or cannot report; its copies are of unknown age."}
      - eval_time: 5m
        alertname: KmirrorDiskLow
        exp_alerts: &low
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a has less than a tenth of its disk left."}

  - name: partitions fail or stop, and topics are skipped
    interval: 1m
    input_series:
      - {series: 'kmirror_partitions{mirror="east",state="MIRRORING",instance="a"}', values: 3 2 3 3}
      - {series: 'kmirror_partitions{mirror="east",state="FAILED",instance="a"}', values: 0 1 0 0}
      - {series: 'kmirror_partitions_damaged{mirror="east",instance="a"}', values: 0 0 0 1}
      - {series: 'kmirror_partitions{mirror="east",state="STOPPED",instance="a"}', values: 2 2 3}
      - {series: 'up{job="kmirror",instance="a"}', values: 1+0x6}
      - {series: 'up{job="kmirror-well",instance="b"}', values: 1+0x6}
      - {series: 'kmirror_rpo_seconds{job="kmirror-well",instance="b"}', values: 1+0x6}
      - {series: 'kmirror_topics_skipped{mirror="east",instance="a"}', values: 1+0x6}
    alert_rule_test:
      - eval_time: 1m
        alertname: KmirrorPartitionsFailed
        exp_alerts: &failed
          - exp_labels: {mirror: east, severity: critical}
            exp_annotations: {summary: "east has failed or damaged partitions. Run `kmirror describe --failed`."}
      - {eval_time: 2m, alertname: KmirrorPartitionsFailed}
      - {eval_time: 3m, alertname: KmirrorPartitionsFailed, exp_alerts: *failed}
      - {eval_time: 1m, alertname: KmirrorPartitionsStopped}
      - eval_time: 2m
        alertname: KmirrorPartitionsStopped
        exp_alerts:
          - exp_labels: {mirror: east, severity: warning}
            exp_annotations: {summary: "Within the last hour, partitions of east were failed over or deleted on the source."}
      - eval_time: 5m
        alertname: KmirrorNothingCopied
        exp_alerts:
          - exp_labels: {job: kmirror, instance: a, severity: critical}
            exp_annotations: {summary: "a has no mirror, or all are failed over."}
      - eval_time: 5m
        alertname: KmirrorTopicsSkipped
        exp_alerts:
          - exp_labels: {mirror: east, severity: warning}
            exp_annotations: {summary: "Some topics match east and are not mirrored. Run `kmirror ready`."}

  - name: records are lost, also while the node is down for days
    interval: 1h
    input_series:
      - {series: 'kmirror_lost_offsets_total{mirror="east",instance="a"}', values: 9+0x25 5 7 _x48 8+0x25}
    alert_rule_test:
      - {eval_time: 26h, alertname: KmirrorOffsetsLost}
      - eval_time: 27h
        alertname: KmirrorOffsetsLost
        exp_alerts: &lost
          - exp_labels: {mirror: east, severity: critical}
            exp_annotations: {summary: "Within the last day, the source of east deleted records before they were copied."}
      - {eval_time: 76h, alertname: KmirrorOffsetsLost, exp_alerts: *lost}
      - {eval_time: 101h, alertname: KmirrorOffsetsLost}

  - name: a disk fills and a certificate runs out
    interval: 1m
    input_series:
      - {series: 'kmirror_disk_free_bytes{instance="a"}', values: 14-1x10}
      - {series: 'kmirror_disk_size_bytes{instance="a"}', values: 100+0x10}
      - {series: 'kmirror_certificate_expiry_timestamp_seconds{owner="the listener SSL"}', values: 1209700+0x3}
    alert_rule_test:
      - {eval_time: 8m, alertname: KmirrorDiskLow}
      - {eval_time: 9m, alertname: KmirrorDiskLow, exp_alerts: *low}
      - {eval_time: 1m, alertname: KmirrorCertificateExpiring}
      - eval_time: 2m
        alertname: KmirrorCertificateExpiring
        exp_alerts:
          - exp_labels: {owner: the listener SSL, severity: warning}
            exp_annotations: {summary: "The certificate of the listener SSL expires within 14 days."}
