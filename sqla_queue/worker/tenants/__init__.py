"""A worker's service of a queue that has `schemas=`, on the threads and connections of one.

| Module | Runs in | Job |
|---|---|---|
| `roster` | the coordinator | Follows which tenants there are, and which are fit to serve. |
| `scout`, `signs` | the coordinator | Polls many tenants with one statement. |
| `chores` | the coordinator | Makes a tenant's periodic calls, seldom unless there is cause. |
| `rota` | the claimer | Has the tenants that have jobs take turns. |
| `rounds` | maintenance | Chooses the next tenant to maintain. |
"""
