//! The outbox and relayed tables when the database goes back in time.

use crate::support::{COUNTERS, Cluster, Recovery};

async fn each_recovery_loses_what_followed_its_backup(mut cluster: Cluster) {
    cluster.connect().await.run(COUNTERS).await;
    for (round, recovery) in Recovery::ALL.into_iter().enumerate() {
        let db = cluster.connect().await;
        db.run("INSERT INTO counters (n) VALUES (1)").await;
        let backup = cluster.back_up(recovery).await;
        db.run("INSERT INTO counters (n) VALUES (2)").await;
        cluster.restore(backup).await;
        assert_eq!(cluster.connect().await.rows("SELECT n FROM counters").await, vec!["1"; round + 1], "{recovery:?}");
    }
}

#[tokio::test]
async fn postgres_goes_back() {
    each_recovery_loses_what_followed_its_backup(Cluster::create().await).await;
}

#[tokio::test]
async fn mariadb_goes_back() {
    each_recovery_loses_what_followed_its_backup(Cluster::mysql("").await).await;
}
