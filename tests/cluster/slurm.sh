#!/bin/sh
# A one-node Slurm with two pretended GPUs, with its state in the working directory.
# Only for private network, host name, mount and process namespaces: see conftest.py.
set -eu
test $$ = 1
here=$PWD

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo wants an address besides 127.0.0.1
hostname localhost
mount -t tmpfs tmpfs /etc/slurm  # the jobstep plugin drops SLURM_CONF
mount -t tmpfs tmpfs /run

mungekey --create --keyfile /run/munge.key
munged --force --key-file /run/munge.key --socket /run/munge.socket --pid-file /run/munge.pid \
    --log-file "$here/munged.log" --seed-file /run/munge.seed

mknod /run/gpu0 c 1 3
mknod /run/gpu1 c 1 5
echo "Name=gpu File=/run/gpu[0-1]" >/etc/slurm/gres.conf
mkdir /run/state /run/spool
cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile=$here/slurmctld.log
SlurmdLogFile=$here/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=3600
KillWait=2
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
PartitionName=gpu Nodes=localhost Default=YES State=UP
EOF

slurmctld -D &
slurmd -D &
until [ "$(sinfo --noheader --format %T 2>/dev/null)" = idle ]; do sleep 0.1; done
touch ready
wait
