-- Indexes are built on these two, so they are renamed in place.
ALTER FUNCTION bikesched_place RENAME TO bikesched_sort_key;
ALTER FUNCTION bikesched_standing RENAME TO bikesched_child_status;

-- No node of version 1 runs any more. The public functions and those of triggers are not listed, so that
-- grants on them and objects that use them stay.
DO $$
BEGIN
    EXECUTE (
        SELECT 'DROP FUNCTION ' || string_agg(p.oid::regprocedure::text, ', ') FROM pg_proc p
        WHERE p.pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'bikesched_jobs'::regclass)
          AND p.proname IN (SELECT 'bikesched_' || unnest('{
              abort, act, admit_children, after, allowance, announce, api_id, api_json, api_name, api_require,
              api_seconds, api_text, at_gate, await_standby, backlog, blocks_own_child, cancel, cancel_children,
              channel, claim, coalesce, control_recurrence, count_jobs, count_lane, count_shelves, count_starts,
              declare_handlers, definition, delete_ended, describe, describe_recurrences, digest, due_recurrences,
              end, end_occurrences, end_stale_transactions, end_stalled_transactions, enqueue, error_group,
              error_line, estimate, exact_up_to, expire_jobs, expire_rest, find, finish, give_way, grant_turns,
              has_children, heartbeat, idle_since, insert_events, insert_jobs, is_dormant, is_handled, is_joinable,
              is_keyed, job_detail, job_history, job_json, job_to_join, join_unique, keyed, lane, leave,
              limited_handlers, list_activity, list_events, list_failures, list_jobs, list_nodes, list_pauses,
              list_queues, load_steps, lock, lock_shared, match, matches, missed_events, next_death, next_recurrence,
              next_tick, next_timer, notify, notify_lane, notify_timer, now, obstacles, pass_turns, pause_queue,
              pending, post, promote, rate_room, ration, record, record_waves, recover, regroup, report_progress,
              report_recurrences, reserve_keys, reset_steps, resume_occurrences, resume_queue, retention, retry,
              run_now, seconds, set_recurrences, settle, settle_children, share_out, shelves, shelves_for,
              similar_keys, states, survey, suspend, take_events, tell_of_end, tell_of_room, tick, tickable,
              ticks_left, topics, uncancelled_children, unfolded, unless_after, utc, wake, watch, with_turn
          }'::text[])));
END $$;
