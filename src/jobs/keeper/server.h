/* The server is a Python process that has imported PyTorch and does nothing but fork keepers. */
#pragma once

/* Gives a socket to a new keeper, or -1 with errno set. The keeper may take seconds to answer, and
 * the socket closes if the server fails. */
int server_request_keeper(int server);
