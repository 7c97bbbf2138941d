-- Whether anything is under way, when the next timer is due, and how long each lane that has jobs is held back.
SELECT bikesched_now() AS now,
       survey.inbox OR EXISTS (SELECT FROM bikesched_jobs WHERE state = 'running') AS busy,
       least((SELECT min(wake_at) FROM bikesched_jobs), bikesched_next_recurrence()) AS next_timer,
       survey.lanes,
       CASE WHEN survey.lanes = '{}' THEN '{}'
            ELSE (bikesched_allowance(survey.lanes, survey.cursors, NULL)).holds END AS holds
FROM bikesched_poll('{}') survey
