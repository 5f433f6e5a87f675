sources:
  - csv: {path: data/events-*.csv}
rows:
  - derive: {time: to_timestamp(seconds)}
  - join: {source: {csv: {path: data/users.csv}}, by: user_id}
  - join: {source: {csv: {path: data/items.csv}}, by: item_id}
  - window:
      by: user_id
      order_by: time
      rows: 50
      columns: {history: list(item_id), last_genre: last(genre)}
  - filter: {column: history, min_length: 1}
split: {time: time, before: {train: 2024-06-18}, rest: eval}
features:
  history: {ops: [{vocabulary: {shared: items, keep_ids: true}}]}
  item: {from: item_id, ops: [{vocabulary: {shared: items, keep_ids: true}}]}
  last_genre: {ops: [{vocabulary: {keep_ids: true}}]}
  age: {ops: [z_score]}
output: {path: out/events}
