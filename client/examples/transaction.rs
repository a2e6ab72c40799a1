//! Saves an order in SQLite and announces it, so that both happen or neither does.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use liftmq::{BoxError, DefaultProducer, Message, Received, Verdict};
use liftmq_nameserver_mock::MockCluster;
use rusqlite::Connection;

type Database = Arc<Mutex<Connection>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cluster =
        MockCluster::builder().transaction_check_interval(Duration::from_millis(200)).start().await?;
    let database = Database::new(Mutex::new(Connection::open_in_memory()?));
    database.lock().unwrap().execute_batch(
        "CREATE TABLE orders (name TEXT PRIMARY KEY, cents INTEGER CHECK (cents > 0));
         CREATE TABLE verdicts (message_id TEXT PRIMARY KEY, committed BOOLEAN);",
    )?;

    let for_checks = database.clone();
    let producer = DefaultProducer::builder("checkout")
        .name_server(cluster.name_server())
        .topic("orders")
        .transaction_checker(move |message| check(for_checks.clone(), message))
        .build()?;
    producer.start().await?;

    for (name, cents) in [("o-1", 350), ("o-2", -1)] {
        let transaction = producer.begin(Message::new("orders", name)).await?;
        match save(&database, transaction.id(), name, cents) {
            Ok(()) => transaction.commit().await?,
            Err(error) => {
                println!("{name} is rolled back: {error}");
                transaction.rollback().await?;
            }
        }
    }

    // As after a crash between the two commits: the broker asks, and the checker finds the order.
    let transaction = producer.begin(Message::new("orders", "o-3")).await?;
    save(&database, transaction.id(), "o-3", 990)?;
    drop(transaction);
    while cluster.messages("orders").len() < 2 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    for message in cluster.messages("orders") {
        assert_ne!(message.body(), "o-2");
        println!("{:?} is delivered", message.body());
    }
    Ok(producer.shutdown().await?)
}

/// The order and the verdict on its message are one SQLite transaction.
fn save(database: &Database, message_id: &str, name: &str, cents: i64) -> rusqlite::Result<()> {
    let mut connection = database.lock().unwrap();
    let local = connection.transaction()?;
    local.execute("INSERT INTO verdicts VALUES (?1, TRUE)", [message_id])?;
    local.execute("INSERT INTO orders VALUES (?1, ?2)", (name, cents))?;
    local.commit()
}

/// Writes "no" if there is no verdict yet, so that a `save` still running elsewhere cannot commit.
async fn check(database: Database, message: Received) -> Result<Verdict, BoxError> {
    let connection = database.lock().unwrap();
    connection.execute("INSERT OR IGNORE INTO verdicts VALUES (?1, FALSE)", [message.id()])?;
    let query = "SELECT committed FROM verdicts WHERE message_id = ?1";
    let committed = connection.query_row(query, [message.id()], |row| row.get(0))?;
    Ok(if committed { Verdict::Commit } else { Verdict::Rollback })
}
