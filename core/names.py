"""The names of workflows, activities, signals and queries. Histories store the values, so they never change."""

# Workflows
REQUEST_WORKFLOW = "ReachRequest"
THREAD_WORKFLOW = "ReachThread"
EVENT_PAGE_WORKFLOW = "ReachEventPage"
ESCALATION_WORKFLOW = "ReachEscalation"
UNMATCHED_CALLBACK_WORKFLOW = "ReachParkedCallback"
BATCH_WORKFLOW = "ReachBatch"
DIGEST_WORKFLOW = "ReachDigest"
SUMMARY_WORKFLOW = "ReachSummary"
CONTROL_WORKFLOW = "ReachControl"
AUDIT_WORKFLOW = "ReachAudit"
RESTORED_KEY_WORKFLOW = "ReachRestoredKey"
ARCHIVE_WORKFLOW = "ReachArchive"
PROBE_WORKFLOW = "ReachProbe"

# Activities
ROUTE = "route"
REROUTE = "reroute"
ADMIT = "admit"
SEND = "send"
LOOK_UP_LEDGER = "look_up_ledger"
QUERY_PROVIDER = "ask_provider"
UPDATE_PROMPT = "show_outcome"
VERIFY_DECISION = "check_decision"
UPDATE_THREAD = "tell_thread"
GRANT_SEND_PERMITS = "give_turns"
OFFER_SEND_PERMITS = "offer_turns"
PUSH_EVENTS = "push_events"
ESCALATE = "call_person"
SEND_NOTICE = "send_notice"
MATCH_CALLBACK = "file_callback"
SEND_CHUNK = "send_chunk"
FOLLOW_ITEMS = "follow_items"
CHECK_HOLD = "check_hold"
LEAVE_WAIT_QUEUE = "leave_line"
WAKE_HELD_REQUESTS = "wake_agent"
OPEN_DIGEST = "open_digest"
WRITE_SUMMARY = "write_summary"
ARCHIVE = "archive"

# Signals to a request
DECISION = "decision"
CANCEL = "cancel"
CALLBACK = "callback"
REISSUE_LINKS = "reissue_links"
SEND_PERMIT = "thread_turn"
CHANNEL_PERMIT = "channel_turn"
DIGEST_RESULT = "digested"

# Signals to the other workflows
THREAD_UPDATE = "news"
MARK_READ = "read"
ESCALATION_ITEM = "trouble"
JOIN_DIGEST = "join"
LEAVE_DIGEST = "leave"
CONTROL_CHANGE = "change"
ARCHIVED = "archived"

# Queries
STATUS_QUERY = "status"
EVENTS_QUERY = "events"
ITEMS_QUERY = "items"
STEP_RESULTS_QUERY = "results"

# Memo fields
OWNER_MEMO = "reach"  # a request's `Ownership`
AUDIT_ENTRY_MEMO = "audit"
CLOSED_AT_MEMO = "closed_at"  # on a restored key: when its request closed
