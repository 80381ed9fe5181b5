"""What the pipeline allows and costs beside a textbook tool loop, on whole recorded conversations.

    python -m benchmarks.conversations DATA_FOLDER [--runs table crowded approvals reads] [--sample 12]

Both players go through the OpenAI SDK to one scripted model, which is sent the HTTP body and knows nothing of the
library. It is faultless, and every pause is approved. So this shows what the pipeline allows, and not how well a
real model does. The conversations are tau-bench's airline (sierra-research/tau-bench, MIT) and BFCL v4's
multi_turn_base (ShishirPatil/gorilla, Apache-2.0).

`table` registers each conversation's own tools. `crowded` registers all of them and 1,000 more. `approvals`
counts the writes that ask, with nothing trusted. `reads` counts the reads that ask, as the tools are and with
each group of them as an `open_world` server. `benchmarks.conversations.notes` counts the writes that ask once
fields are declared. benchmarks/README.md has the method.
"""
