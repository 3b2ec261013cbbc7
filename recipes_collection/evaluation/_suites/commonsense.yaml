# Zero-shot reading and common-sense tasks. Their data comes from the hub.
tasks: [arc_easy, arc_challenge, hellaswag, lambada_openai, piqa, winogrande]
