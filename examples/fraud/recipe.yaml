sources:
  - csv: {path: data/payments.csv}
rows:
  - join: {source: {csv: {path: data/customers.csv}}, by: customer}
  - join: {source: {csv: {path: data/prices.csv}}, by: item, as_of: paid, source_as_of: since}
  - window:
      by: customer
      order_by: paid
      within: 7d
      columns: {week_count: count(*), week_mean: avg(amount)}
  - derive:
      of_price: amount / price
      of_week: amount / week_mean
      account_days: date_diff('day', opened, paid)
split: {time: paid, before: {train: 2024-02-20}, rest: eval}
features:
  numbers: {from: [of_price, of_week, account_days, week_count], ops: [{z_score: {per_element: true}}]}
  shop_risk: {from: shop, ops: [{target_mean: {target: fraud}}, z_score]}
  shop_share: {from: shop, ops: [frequency]}
  fraud: {}
output: {path: out/payments}
