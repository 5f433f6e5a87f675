sources:
  - audio: {path: data/clips}   # WAV, FLAC, MP3 and Ogg, at mixed rates

rows:
  - filter: {where: "duration <= 30"}   # from the header, with no decoding
  - join: {source: {csv: {path: data/transcripts.csv}}, by: file_name, how: inner}

split: {by: file_name, fractions: {train: 0.9, eval: 0.1}}

features:
  frames: {from: audio, ops: [{decode_audio: {rate: 16000}}, {log_mel: {like: whisper}}]}
  tokens: {from: text, ops: [lowercase, words, vocabulary]}

bad_rows: {max: 0.05}

output: {path: out, format: binary}
