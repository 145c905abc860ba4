"""Every setting, declared once. A field `max_num_seqs` is the flag --max-num-seqs and the variable BATON_MAX_NUM_SEQS.

The command line writes its flags into the environment, and services read only that, so no secret shows in `ps`.
"""
