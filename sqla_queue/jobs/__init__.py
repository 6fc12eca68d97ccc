"""What can happen to a job, one feature a file. These functions never commit.

- Getting in: `enqueue`, `bulk` and `rows`, with `options`, `buffer`, `insert` and `notify`.
- Running: `lanes`, `claim`, `fencing`, `leases` and `progress`.
- Ending: `finish`, `retry` with `backoff`, `cancel`, `expiry`, `discard` and `dead_hooks`.
- What plain SQL or a rule of the database gets in the way of: `adoption`, `routing`, `refusals`.
- Durable steps: `steps`, `messages`, `children`, `waking` and `rewinding`.
- Flow control: `unique`, `debounce`, `limits`, `pause`, and `labels` for fair shares and batches.
- Waiting for other jobs: `serial` and `dependencies`, both through `signals` and `release`, with
  `signal_reader`, `bookmarks` and `stored_results`.
"""
