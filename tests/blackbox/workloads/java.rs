//! A Java runtime with a trust store of its own trusts the gateway.

use super::stocked_daemon;
use crate::harness::internet::Internet;
use crate::harness::is_in_the_rig;
use crate::harness::program::printed;

/// Each runtime is put in place after the create, as one that a job downloads would be.
const SCRIPT: &str = r#"set -e
for store in jks p12; do
    cp -al /opt/jdk /home/user/$store
    cp --remove-destination /opt/cacerts.$store /home/user/$store/lib/security/cacerts
done
fetch="-XX:TieredStopAtLevel=1 -cp /opt Fetch https://allowed.test/"
env -i /home/user/jks/bin/java $fetch 2>&1
ln -s /home/user/p12/bin/java /usr/bin/java
sudo -u user java $fetch 2>&1
/home/user/p12/bin/keytool -list -cacerts -storepass changeit | grep -c trustedCertEntry > /after
/home/user/jks/bin/keytool -list -keystore /opt/cacerts.jks -storepass changeit | grep -c trustedCertEntry > /before
echo $(($(cat /after) - $(cat /before)))"#;

#[tokio::test]
async fn a_jdk_with_its_own_trust_store_trusts_the_gateway_however_it_is_started() {
    if is_in_the_rig("a JVM takes many minutes there") {
        return;
    }
    let internet = Internet::start();
    let daemon = stocked_daemon(&internet).await;
    let run = ["run", "-t", "stocked", "--allow", "allowed.test", "--", "bash", "-c", SCRIPT];
    assert_eq!(printed(&mut daemon.kindling(&run)), "200\n200\n1");
    // The gateway has read both requests, so the certificate was its own.
    let audit = daemon.audit(&[], usize::MAX).await.unwrap();
    assert_eq!(audit.iter().filter(|record| record.path.is_some()).count(), 2);
}
