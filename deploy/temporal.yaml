# Temporal's dynamic configuration, for docker-compose.yml.

# The width of the ID columns in PostgreSQL.
limit.maxIDLength:
  - value: 255

# At their defaults, these two limits slow a busy server.
history.transferProcessorMaxPollRPS:
  - value: 1000
history.timerProcessorMaxPollRPS:
  - value: 200

# With a single server, more partitions would only add forwarding.
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1

# Lets a worker use search attributes as soon as it has registered them.
system.forceSearchAttributesCacheRefreshOnRead:
  - value: true

# Limits list and count calls, and the lookup of callbacks that have only a receipt. The default is 10 per second.
frontend.namespaceRPS.visibility:
  - value: 500
