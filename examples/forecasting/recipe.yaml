sources:
  - csv: {path: data/readings-*.csv}
rows:
  - window:
      by: meter
      order_by: hour
      rows: 24
      max_gap: 1h
      per_split: true
      columns: {past: list(load)}
  - filter: {column: past, min_length: 24}
split: {time: hour, before: {train: 2024-01-25}, rest: eval}
features:
  past: {ops: [{z_score: {by: meter}}]}
  next: {from: load, ops: [{z_score: {by: meter}}]}
  meter: {}
  load: {}
output: {path: out/meters}
