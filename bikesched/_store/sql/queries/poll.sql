-- The outer join makes it look for silent callers first, so that the poll sees the commit of one that has ended.
SELECT polled.*, silent_callers, bikesched_next_tick($2, $3) AS next_tick, bikesched_next_limit() AS next_limit,
       bikesched_clock_peak() AS clock_peak
FROM bikesched_has_silent_callers() silent_callers LEFT JOIN bikesched_poll($1) polled ON true
