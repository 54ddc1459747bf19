//! GSSAPI, against MIT's KDC and a stock broker.

use kmirror_harness::{Cluster, Kdc, Release, assert_mirrored};

use crate::fixtures::mirror;

#[test]
fn a_mirror_logs_in_with_a_keytab_and_again_while_it_runs() {
    let kdc = Kdc::start(&["kafka/127.0.0.1", "mirror"]);
    let jaas = |principal: &str| {
        format!(
            "com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true \
             keyTab=\"{}\" principal=\"{principal}@KMIRROR.TEST\";",
            kdc.keytab().display()
        )
    };
    let config = kdc.config().display().to_string();
    let kafka = Cluster::builder(Release::LATEST)
        .jvm_flags(&["-XX:TieredStopAtLevel=1", &format!("-Djava.security.krb5.conf={config}")])
        .listener("KERBEROS", "SASL_PLAINTEXT")
        .property("sasl.kerberos.service.name", "kafka")
        .property("connections.max.reauth.ms", "2000")
        .property("listener.name.kerberos.gssapi.sasl.jaas.config", &jaas("kafka/127.0.0.1"))
        .start();
    let source = kafka.client();
    source.create_topic("tickets", 1, &[]);
    let start = |jaas: String| {
        mirror(kafka.broker(1).listener("KERBEROS"), "tickets")
            .launcher(&["env", &format!("KRB5_CONFIG={config}")])
            .set_mirror("security.protocol", "SASL_PLAINTEXT")
            .set_mirror("sasl.kerberos.service.name", "kafka")
            .set_mirror("sasl.jaas.config", &jaas)
            .start()
    };
    let node = start(jaas("mirror"));
    let load = source.start_load("tickets", 100, 100);
    node.wait_for_status("tickets", 0, |row| row.destination_offset > Some(500));
    drop(load);
    assert_mirrored(&source, &node, "tickets");
    assert!(!node.log().contains("WARN"), "{}", node.log());

    let cache = kdc.ticket_cache("mirror");
    let cached =
        start(format!("M required useTicketCache=true ticketCache=\"{}\";", cache.display()));
    assert_mirrored(&source, &cached, "tickets");
    start(jaas("stranger")).wait_for_log("check the keytab or ticket");
}
