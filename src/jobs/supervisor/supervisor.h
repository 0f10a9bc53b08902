/* The supervisor runs the jobs of one run: `covey --supervise [SOCKET]`. It is one event loop in a
 * process of its own, whose parent is the run's owner: `covey run` or a Python program.
 *
 * From the owner:  open FOLDER KIND FUNCTION SERVER_FD ASKS_FIRST IS_TEMPORARY OPTIONS METRIC_RULES
 *                  job KEY LABEL COMMAND CONFIG PAYLOAD (numbered from 0, as INDEX)
 *                  close                            (no more jobs will come)
 *                  go                               (records the jobs so far, and starts)
 *                  confirm INDEX | cancel INDEX | stop GRACE_MS
 *                  keep                             (the temporary folder)
 * To the owner:    opened | refused STATUS MESSAGE
 *                  note TEXT | waiting REASON IS_FOR_OTHERS
 *                  skipped INDEX ID STATE REPORTS
 *                  placed INDEX                     (if it asks first)
 *                  started INDEX ID DEVICES
 *                  report INDEX STEP METRICS
 *                  resumed INDEX REPORTS            (those that stand from earlier attempts)
 *                  requeued INDEX REASON
 *                  ended INDEX ID STATE MESSAGE LOG_TAIL DETAILS
 *                  lineage COPIES                   (under PBT)
 *                  closed STATUS MESSAGE            (why the run halted, if it did)
 * To the control socket, which answers "ok" and what follows the arrow, or "refused MESSAGE
 * STATUS": report TOKEN STEP METRICS STATE CONFIG -> nothing | copy PATH | stop BEST_PATH copied
 * TOKEN STATE VALUES CONFIG fetch TOKEN INDEX -> PATH        (of its latest state; "" is the job's
 * own INDEX) resume TOKEN -> STEPS REPORTS    (from its own) board TOKEN -> ROW... layout TOKEN
 * LAYOUT -> LAYOUT    (the first that any job gave) notice TOKEN TEXT outcome TOKEN KIND
 * RESULT_BYTES GPU_PEAK MESSAGE TRACE DETAILS (KIND is returned, raised or unsaved) cancel ID...
 *
 * A command's payload packs its arguments. In them a zero byte and the first letter of seed, dir or
 * port stands for that value. */
#pragma once

int supervisor_main(int socket);
