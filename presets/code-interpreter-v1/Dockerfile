ARG BASE=base
FROM $BASE
RUN pip install --no-cache-dir --root-user-action=ignore ipykernel matplotlib pandas
COPY server.py context.py /opt/interpreter/
COPY kindling_kernel.py /opt/interpreter/helpers/
USER user
WORKDIR /home/user
# Python looks in the user's packages only if their folder is there when it starts.
RUN mkdir -p "$(python3 -m site --user-site)"
