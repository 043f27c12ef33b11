# shoal serve FOLDER --config configs/jiuge-awq.yaml
# Jiuge in AWQ's four bits, on a GPU or a CPU. The format is read from the checkpoint.
model: /mnt/models/jiuge-awq # unless FOLDER is given
served_model_name: jiuge
trust_remote_code: true # its tokenizer is Python, so read that file first
max_model_len: 8192
