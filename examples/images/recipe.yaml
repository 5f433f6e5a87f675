sources:
  - images: {path: data}   # data/train/CLASS/... and data/test/CLASS/...

rows:
  - filter: {where: "least(width, height) >= 48"}   # from the header, with no decoding

features:
  # What the shards hold.
  image: {ops: [decode_image, {resize: {shorter: 48}}, {encode_image: {quality: 90}}]}
  # What the model takes. Its statistics come from the same pass, and serving makes it of a raw file.
  pixels:
    from: image
    ops: [decode_image, {resize: {shorter: 48}}, {center_crop: {size: 40}}, {z_score: {per_channel: true}}]
    store: false
  label: {ops: [label]}

bad_rows: {max: 0.05}   # broken files go to out/rejects/

output: {path: out}
