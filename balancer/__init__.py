"""Who gets the next call. Pure Python: time and randomness are passed in.

Internal to balanced-experts: use it through `experts.LoadBalancer`.
"""
