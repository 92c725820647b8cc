//! The console's pages for the sets of other programs.

use super::*;
use crate::support::Browser;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_operator_rejects_a_mass_update_and_takes_one_row_back() {
    let app = orders(Engine::Postgres, "orders { hold-over: 2 }").await;
    commit(&app, "UPDATE orders SET status = 'cancelled'").await;
    let browser = Browser::start().await;
    browser.open(&format!("{}/console#token={}", app.url, App::sign(&operator()))).await;
    browser.await_text(&["1 change set awaits review"]).await;
    browser.press("Review them").await;
    browser.await_text(&["Updated 3 orders (status)", "cancelled"]).await;
    browser.press("Reject").await;
    browser.await_text(&["the held events are never sent"]).await;
    browser.press("Reject").await;
    browser.await_text(&["3 rows went back"]).await;

    let id = commit(&app, "UPDATE orders SET status = 'lost' WHERE id < 3").await;
    let later = commit(&app, "UPDATE orders SET status = 'found' WHERE id = 2").await;
    browser.open(&format!("{}/console#/set?id={id}", app.url)).await;
    browser.press("Undo").await;
    browser.await_text(&[&format!("in set {later}"), "Undo the other rows all the same"]).await;
    browser.press("Cancel").await;

    browser.press("Change sets").await;
    browser.type_into("//input[@name = 'table']", "orders").await;
    browser.type_into("//input[@name = 'key']", "1\n").await;
    assert!(!browser.await_text(&["Undo for this row only", &id]).await.contains(&later));
    browser.click(&format!("//input[@aria-label = 'Select change set {id}']")).await;
    browser.press("Undo for this row only").await;
    browser.await_text(&["Only orders 1 goes back"]).await;
    browser.press("Undo").await;
    browser.await_text(&["1 row went back"]).await;
    assert_eq!(all_orders(&app).await, ["1|placed|a", "2|found|b", "3|placed|c"]);
    assert_eq!(browser.page_errors().await, [""; 0]);
}
