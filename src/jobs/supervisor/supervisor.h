/* The supervisor runs the jobs of one run: `covey --supervise [SOCKET]`. It is one event loop in a
 * process of its own, whose parent is the run's owner: `covey run` or a Python program.
 *
 * From the owner:
 *   open FOLDER KIND SERVER_FD ASKS_FIRST IS_TEMPORARY OPTIONS METRIC_RULES [ROLE HOME]
 *   work FINGERPRINT [MODULES FIRST_POSITION]
 *                                            (unless the run is temporary or a branch)
 *   job KEY LABEL COMMAND CONFIG PAYLOAD [MAPPED_FILES [CONFIG_NAME CONFIG_DIGEST]]
 *                                            (numbered from 0, as INDEX)
 *   close                                    (no more jobs will come)
 *   go                                       (records the jobs so far, and starts)
 *   confirm INDEX | cancel INDEX | stop GRACE_MS
 *   keep                                     (the temporary folder)
 *
 * To the owner:
 *   opened CONTROL_SOCKET HAS_RELATIVE_PATHS
 *   refused STATUS MESSAGE                   (to "open", "work" or "go")
 *   note TEXT | waiting REASON IS_FOR_OTHERS
 *   skipped INDEX ID STATE REPORTS
 *   placed INDEX                             (if it asks first)
 *   started INDEX ID DEVICES
 *   report INDEX STEP METRICS
 *   resumed INDEX REPORTS                    (those that stand from earlier attempts)
 *   requeued INDEX REASON | paused INDEX
 *   ended INDEX ID STATE MESSAGE LOG_TAIL DETAILS EXIT_CODE SIGNAL RESULT_BYTES SUMMARY
 *   lineage COPIES                           (under PBT)
 *   closed STATUS MESSAGE                    (why the run halted, if it did)
 *
 * To the control socket, whose answer is "ok" and what follows the arrow:
 *   report TOKEN STEP METRICS STATE CONFIG -> nothing | copy PATH | outdone | stop BEST_PATH
 *   stop TOKEN -> stop BEST_PATH             (from one that is outdone, and would train on)
 *   await TOKEN CONFIG -> nothing | copy PATH | pause
 *                                            (under synchronous PBT, as a generation ends)
 *   paused TOKEN KEEPS_REPORTS POSITION      (from one that must pause, and would train on)
 *   position TOKEN -> POSITION               (of its last pause)
 *   copied TOKEN STATE VALUES CONFIG
 *   revise TOKEN VALUES CONFIG               (its last copy; no VALUES takes that back)
 *   fetch TOKEN INDEX -> PATH                (of its latest state; "" is the job's own INDEX)
 *   resume TOKEN -> STEPS IS_OUTDONE REPORTS (from its own)
 *   board TOKEN -> ROW...
 *   layout TOKEN LAYOUT -> LAYOUT            (the first that any job gave)
 *   notice TOKEN TEXT
 *   inputs TOKEN SIGHTINGS                   (each of jobs/watch/watch.h, and then its name)
 *   imports TOKEN NEWS                       (for the Python server)
 *   outcome TOKEN returned|raised|unsaved|stale RESULT_BYTES GPU_PEAK MESSAGE TRACE DETAILS SUMMARY
 *           IGNORES_SIGTERM                  (a stale job runs again, cold, unless it is refused)
 *   cancel ID...
 * Or the answer is "refused MESSAGE STATUS".
 *
 * A command's payload packs its arguments. In them a zero byte and the first letter of seed, dir or
 * port stands for that value. A Python job's payload packs its kind and its pickles.
 *
 * On a cluster, the supervisor beside the caller has the ROLE "head", and one on each node the ROLE
 * "branch". Whoever carries a branch's messages says "join NAME" on the head's control socket, and
 * from then on the head is that branch's owner.
 *
 * Head to its owner:
 *   demand COUNT                             (of jobs that wait for a node)
 * Owner to its head:
 *   hindered REASON                          (why it has no node)
 * Head to a branch:
 *   invite WANTS_PLACES WORKLOAD JUDGES_REPORTS
 *   confirm INDEX ID POSITION SEED ATTEMPTS SETBACK PAYLOAD
 *   answer INDEX TICKET ANSWER
 * Branch to its head:
 *   ask INDEX TICKET REQUEST                 (from its control socket; ticket 0 gets no answer)
 *   leaving
 */
#pragma once

int supervisor_main(int socket);
